# Real photos and video frames on two CPU cores, from pretrained encoders. docs/results.md has the commands
# that pack the data, and what it reaches.
#
#   metaloom train yaml/flickr8k-msrvtt.yaml
output: ../runs/flickr8k-msrvtt
steps: 400
eval_every: 0
eval_first: false
save_every: 5min
log_every: 50
precision: fast

train:
  # The photos enter twice: large, cheap batches for the embeddings, and small ones for fusion.
  photos-contrast:
    data: ../data/flickr8k.train.yaml
    batch: 128
    weight: 6
    objectives: [vtc]
    crop: center
    cache: true
  photos:
    data: ../data/flickr8k.train.yaml
    batch: 32
    weight: 3
    objectives: [mlm, vtm, vtc]
    crop: center
    cache: true
  # Masked frames differ at every visit, so these cannot be cached.
  videos:
    data: ../data/msrvtt.train.yaml
    frames: 2
    batch: 16
    weight: 1
    objectives: [mlm, vtm, vtc, mvm_hog]

val:
  flickr8k: {data: ../data/flickr8k.val.yaml, evaluate: retrieval}

model:
  size: 160
  vision: {pretrained: facebook/dinov2-small, subdivide: 3, freeze: true}
  text: {pretrained: sentence-transformers/all-MiniLM-L6-v2, encoder_layers: 6, fusion_layers: 2}

masks: {kinds: [random]}
matching: {hard: true, negative_group: 16}

optimizer:
  lr: 1e-3
  weight_decay: 0.05
  groups:
    text: {lr_scale: 0.1}
    fusion: {lr_scale: 0.2}
