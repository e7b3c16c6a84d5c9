# A small LAVSE on made-up region features. `metaloom demo --task retrieval` writes this file and its data.
# Only English is paired with images. German is learned from translations, and then finds images too.
task: retrieval
output: run
steps: 300
eval_every: 100
eval_first: true
log_every: 50

train:
  en: {data: data/train_caps.en.txt, batch: 48}
  en-de: {data: data/train_caps.en.txt, translation: data/train_caps.de.txt, batch: 32, every_step: true}

val:
  en: {data: data/dev_caps.en.txt}
  de: {data: data/dev_caps.de.txt}

model:
  width: 64
  text: {embedding: liwe, letters: 10, letter_width: 8, hidden: [64], word_width: 48}

optimizer: {kind: adamax, lr: 1e-2, betas: [0.9, 0.999], weight_decay: 0, clip: 2}
