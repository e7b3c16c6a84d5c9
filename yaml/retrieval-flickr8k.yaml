# A small LAVSE on Flickr8k in English and German, for one CPU core, over a frozen DINOv2.
# docs/results.md has the commands that prepare the data, and what it reaches.
#
#   metaloom train yaml/retrieval-flickr8k.yaml
#   metaloom train yaml/retrieval-flickr8k.yaml train.en-de=null output=runs/retrieval-flickr8k-alone
task: retrieval
output: ../runs/retrieval-flickr8k
steps: 800
eval_every: 0
log_every: 100

train:
  en: {data: ../data/flickr8k.train.yaml, batch: 128, crop: center, cache: true}
  de: {data: ../data/flickr8k-de.train.yaml, batch: 128, crop: center, cache: true}
  en-de:
    data: ../data/flickr8k-parallel.en.txt
    translation: ../data/flickr8k-parallel.de.txt
    batch: 64
    every_step: true

val:
  en: {data: ../data/flickr8k.val.yaml, cache: true}
  de: {data: ../data/flickr8k-de.val.yaml, cache: true}

model:
  width: 128
  size: 160
  vision: {pretrained: facebook/dinov2-small, subdivide: 3, freeze: true}
  text: {embedding: liwe, letters: 16, letter_width: 16, hidden: [256], word_width: 128, max_words: 32}

# Slower to harden than the paper's, because this run is over after two passes.
hinge: {image_text_beta: 0.995, parallel_beta: 0.991}
loss_weights: {image_text: 128, parallel: 64}

optimizer: {kind: adamax, lr: 8e-3, betas: [0.9, 0.999], weight_decay: 0, clip: 2, warmup: 0.05}
