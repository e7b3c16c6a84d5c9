"""Peak memory of a training step at 224 px as the contrastive pool grows: python -m benchmarks.pool_memory

The model is a small Video Swin, so that the largest pool takes minutes on a CPU. Cached pools run for as
many steps as give 4,096 samples, since the heap grows a little with every pass, whatever the pool.
"""

from benchmarks.memory import QUIET, measure, workspace

MICRO_BATCH, SIDE = 64, 224
SETTINGS = ["train.more=null", "train.images.objectives=vtc", f"model.size={SIDE}"]
SETTINGS += ["model.vision.width=16", "model.text.encoder_layers=1", "model.text.fusion_layers=null"]

with workspace(4096) as folder:
    print("| pool | micro-batch | peak memory | less the uint8 inputs | CPU time |\n|---|---|---|---|---|")
    for pool, micro_batch in [(64, MICRO_BATCH), (4096, MICRO_BATCH), (512, 512)]:
        sizes = [f"train.images.batch={pool}", f"train.images.micro_batch={micro_batch}"]
        sizes.append(f"steps={4096 // pool if micro_batch == MICRO_BATCH else 1}")
        command = ["train", "config.yaml", f"output=run-{pool}-{micro_batch}", *SETTINGS, *sizes, *QUIET]
        peak, seconds = measure(folder, command)
        rest = peak - pool * SIDE * SIDE * 3 / 2**20
        print(f"| {pool:,} | {micro_batch} | {peak:,.0f} MB | {rest:,.0f} MB | {seconds:.0f} s |", flush=True)
