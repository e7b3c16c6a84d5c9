# Does a visual target help an inflated Swin-T learn J-HMDB and MSR-VTT? Small enough for many runs on one core.
# docs/results.md has the variants that were compared, and the commands that make the data.
output: ../../runs/mvm-swin
steps: 160
eval_every: 0
eval_first: false
log_every: 20
precision: fast

train:
  jhmdb:
    data: ../../data/jhmdb.train.yaml
    frames: 2
    crop: squash
    batch: 16
    weight: 1
    objectives: [vtc]
    prompt: a video of a person doing
  msrvtt:
    data: ../../data/msrvtt.train.yaml
    captions: first
    frames: 2
    crop: squash
    batch: 16
    weight: 1
    objectives: [vtc]

val:
  jhmdb: {data: ../../data/jhmdb.val.yaml, evaluate: classification, prompt: a video of a person doing}
  msrvtt: {data: ../../data/msrvtt.test.yaml, evaluate: retrieval, captions: first}

model:
  size: 96
  vision: {swin: tiny, weights: microsoft/swin-tiny-patch4-window7-224, drop_path: 0}
  text: {pretrained: sentence-transformers/all-MiniLM-L6-v2, encoder_layers: 6, fusion_layers: 1, dropout: 0}
freeze: [text, vision.patch_embed, vision.layers.0, vision.layers.1, vision.layers.2]

masks: {kinds: [random], patch_rate: 0.3}
targets:
  vq: {codebook: ../../data/msrvtt-codes.safetensors}
  feature: {teacher: microsoft/swin-tiny-patch4-window7-224}

optimizer:
  lr: 1e-3
  weight_decay: 0.05
  groups:
    vision: {lr_scale: 0.2}
    fusion: {lr_scale: 0.3}
