# A small run for comparing visual targets on MSR-VTT frames. Unlike flickr8k-msrvtt.yaml it trains the
# vision encoder, at a low resolution, so that a target can change it.
#
#   metaloom data pack MSRVTT_FRAMES --captions videodatainfo.json --out data/msrvtt.yaml
#   metaloom codebook data/msrvtt.train.yaml --size 96 --codes 256 --out data/msrvtt-codes.safetensors
#   metaloom train yaml/mvm-comparison.yaml train.msrvtt.objectives=mlm,vtm,vtc,mvm_hog output=runs/hog
output: ../runs/mvm-comparison
steps: 80
eval_every: 0
eval_first: false
log_every: 20
precision: fast

train:
  msrvtt: {data: ../data/msrvtt.train.yaml, frames: 2, batch: 16, objectives: [mlm, vtm, vtc]}

val:
  msrvtt: {data: ../data/msrvtt.test.yaml, evaluate: retrieval, shortlist: 4}

model:
  size: 96
  vision: {pretrained: facebook/dinov2-small}
  text: {pretrained: sentence-transformers/all-MiniLM-L6-v2, encoder_layers: 6, fusion_layers: 2}

masks: {kinds: [random]}
matching: {negatives: 1}
targets:
  vq: {codebook: ../data/msrvtt-codes.safetensors}
  feature: {teacher: facebook/dinov2-small}

optimizer:
  lr: 1e-3
  weight_decay: 0.05
  groups:
    vision: {lr_scale: 0.01}
    text: {lr_scale: 0.05}
    fusion: {lr_scale: 0.2}
