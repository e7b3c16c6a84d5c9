output: ../../runs/jhmdb
steps: 0
precision: fast
train:
  clips:
    data: ../../data/jhmdb.train.yaml
    frames: 4
    batch: 32
    objectives: [vtc]
    prompt: a video of a person doing
    cache: true
  photos:
    data: ../../data/photos.yaml
    batch: 32
    objectives: [vtc]
    cache: true
model:
  pretrained: google/siglip2-base-patch16-224
  temporal: {layers: 2}
  frozen: {vision_blocks: 10, text_blocks: 11}
