# Pretraining and retrieval in one run, on one vision encoder. It uses the data of `metaloom demo`.
#
#   metaloom demo --no-train
#   metaloom train yaml/joint.yaml
task: joint
output: ../runs/joint
steps: 400
eval_every: 200
eval_first: true
log_every: 100

tasks:
  pretrain:
    model:
      size: 64
      embedding_width: 64
      vision: &vision {width: 16, depths: [1, 1, 1, 1], heads: [1, 1, 2, 4], drop_path: 0}
      text: {tokenizer: ../demo/data/vocab.txt, width: 64, heads: 2, fusion_layers: 2, dropout: 0}
  retrieval:
    model:
      size: 64
      width: 64
      vision: *vision
      text: {embedding: table, word_width: 48}
share: [vision]

train:
  videos:
    task: pretrain
    data: ../demo/data/videos.train.yaml
    batch: 16
    weight: 1
    objectives: [mlm, vtm, vtc, mvm_hog]
  images: {task: retrieval, data: ../demo/data/images.train.yaml, batch: 32, weight: 1, crop: center}

val:
  videos: {task: pretrain, data: ../demo/data/videos.val.yaml}
  images: {task: retrieval, data: ../demo/data/images.val.yaml}

optimizer: {lr: 1.5e-3}
