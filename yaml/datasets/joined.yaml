# Captions from any caption file, joined to the rows by key on first use. These are VIOLET's file names.
img: img_msrvtt.tsv
caption: txt_msrvtt-retrieval.json
split: test
