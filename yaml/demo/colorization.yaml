# The basic network on drawn landscapes. `metaloom demo --task colorization` writes this file and its data.
task: colorization
output: run
steps: 200
eval_every: 100
eval_first: true
save_every: 100
log_every: 25

train:
  landscapes: {data: data/train, batch: 8, flip: 0.5}

val:
  landscapes: {data: data/val, size: 96}

model: {network: basic, space: lab, size: 48, loss: l2}
optimizer: {lr: 2e-3, warmup: 0.1}
