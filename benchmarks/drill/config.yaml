# A very small model with dropout, so that the drill's time goes into starting, saving and resuming.
output: run
steps: 40
eval_every: 50
save_every: 5
log_every: 1
device: cpu
threads: 1
workers: 1
rank_timeout: 300

train:
  images: {data: data/images.train.yaml, frames: 1, batch: 8, objectives: [mlm, vtm, vtc]}
  videos: {data: data/videos.train.yaml, frames: 2, batch: 8, objectives: [mlm, vtm, vtc, mvm_hog, mvm_vq]}
val:
  videos: {data: data/videos.val.yaml, frames: 2}

model:
  size: 64
  embedding_width: 16
  vision: {width: 8, depths: [1, 1, 1, 1], heads: [1, 1, 2, 2], drop_path: 0.1}
  text: {tokenizer: data/vocab.txt, width: 16, heads: 2, fusion_layers: 1, dropout: 0.1}
targets:
  vq: {codebook: data/codebook.safetensors}
optimizer: {lr: 1e-3}
