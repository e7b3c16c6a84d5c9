# Many shards as one dataset. A key need only be unique within its shard.
composite: true

# A list of shards, or the name of a text file that lists one per line.
img:
  - shards/0.img.tsv
  - shards/1.img.tsv
caption:
  - shards/0.caption.tsv
  - shards/1.caption.tsv

# Optional. Lines of "shard, row, caption index", one per sample.
caption_linelist: train.caption.linelist.tsv
