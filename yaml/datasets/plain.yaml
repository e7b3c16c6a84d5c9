# One visual TSV, and a caption TSV with the same keys in the same order. Paths are relative to this file.
img: train.img.tsv
caption: train.caption.tsv

# Optional. Lines of "row, caption index", one per sample. Without it, every caption is a sample.
caption_linelist: train.caption.linelist.tsv
