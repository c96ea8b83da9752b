import bz2
import gzip

import pyarrow as pa
import pytest

from mlindex.errors import ManifestError

F2, F3 = "f0,f1", "f0,f1,f2"
PETS = [("a.jpg", 1, "a cat"), ("b.jpg", 2, "two dogs")]
PETS_CSV = "path,n,caption\na.jpg,1,a cat\nb.jpg,2,two dogs\n"

# name: (content, fields, rows). A name's extension is the file's.
FILES = {
    "imagenet.txt": ("n01/a.JPEG 0\nn02/b.JPEG 1\n", F2, [("n01/a.JPEG", 0), ("n02/b.JPEG", 1)]),
    "spaced-paths.txt": (
        "my cats/a b.jpg 0\nc.jpg 1\n",
        F2,
        [("my cats/a b.jpg", 0), ("c.jpg", 1)],
    ),
    "captions.txt": (
        "a.jpg a cat,  asleep\nb.jpg a dog, awake\n",
        F2,
        [("a.jpg", "a cat,  asleep"), ("b.jpg", "a dog, awake")],
    ),
    "even-captions.txt": (
        "a.jpg a cat\nb.jpg a dog\n",
        F2,
        [("a.jpg", "a cat"), ("b.jpg", "a dog")],
    ),
    "spaced-header.txt": ("path label\na.jpg cat\n", "path,label", [("a.jpg", "cat")]),
    "librispeech.txt": (
        "84-121-0000 GO DO YOU HEAR\n84-121-0001 IT'S LATE\n",
        F2,
        [("84-121-0000", "GO DO YOU HEAR"), ("84-121-0001", "IT'S LATE")],
    ),
    "wav.scp": (
        "u1 flac -d a.flac |\nu2 flac -d b.flac |\n",
        F2,
        [("u1", "flac -d a.flac |"), ("u2", "flac -d b.flac |")],
    ),
    "paths.scp": ("u1 /d/a.wav\nu2 /d/b.wav\n", F2, [("u1", "/d/a.wav"), ("u2", "/d/b.wav")]),
    "segments": (
        "u1 r1 0.0 1.5\nu2  r1 1.5 3.25\n",
        "f0,f1,f2,f3",
        [("u1", "r1", 0.0, 1.5), ("u2", "r1", 1.5, 3.25)],
    ),
    "synsets.txt": (
        "n01 tench, Tinca tinca\nn02 goldfish, Carassius\nn03 shark, man-eater, great white\n",
        F2,
        [
            ("n01", "tench, Tinca tinca"),
            ("n02", "goldfish, Carassius"),
            ("n03", "shark, man-eater, great white"),
        ],
    ),
    "flickr.token": (
        "a.jpg#0\tA dog , wet .\na.jpg#1\tA dog , dry .\n",
        F2,
        [("a.jpg#0", "A dog , wet ."), ("a.jpg#1", "A dog , dry .")],
    ),
    "conceptual.tsv": (
        'a "big" day, out\thttp://x.org/a.jpg?w=1,2\n"wow" he said\thttp://x.org/b\n',
        F2,
        [('a "big" day, out', "http://x.org/a.jpg?w=1,2"), ('"wow" he said', "http://x.org/b")],
    ),
    "fairseq.tsv": ("/data/root\na.wav\t16\nb.wav\t32\n", F2, [("a.wav", 16), ("b.wav", 32)]),
    "fairseq-one.tsv": ("data/\na.wav\t16\n", F2, [("a.wav", 16)]),
    "folder-and-list.txt": ("/data/root\na.wav\nb.wav\n", "f0", [("a.wav",), ("b.wav",)]),
    "folder-and-list.tsv": ("data/train\nx/a.wav\nx/b.wav\n", "f0", [("x/a.wav",), ("x/b.wav",)]),
    "bucket-and-list.txt": ("s3://b/audio.v2\na.wav\n", "f0", [("a.wav",)]),
    "drive-and-list.csv": ("D:\\my data\\\na.wav\nb.wav\n", "f0", [("a.wav",), ("b.wav",)]),
    "folder-and-scans.txt": ("/data/\na.dcm\nb.dcm\n", "f0", [("a.dcm",), ("b.dcm",)]),
    "folder-and-clips.tsv": ("/data\nx/a\t3\nx/b\t4\n", F2, [("x/a", 3), ("x/b", 4)]),
    "count-and-list.txt": ("2\na.wav\nb.wav\n", "f0", [("a.wav",), ("b.wav",)]),
    "rooted-first.txt": ("/d/a.wav\nb.wav\n", "f0", [("/d/a.wav",), ("b.wav",)]),
    "header-ends-in-commas.csv": (
        "Image Index,x,,,\na.png,0.5\nb.png,1.5\n",
        "Image Index,x",
        [("a.png", 0.5), ("b.png", 1.5)],
    ),
    "title-and-commas.csv": (
        "Pet report,,,\npath,n,,\na.png,1\nb.png,2\nc.png,3\n",
        "path,n",
        [("a.png", 1), ("b.png", 2), ("c.png", 3)],
    ),
    "rows-end-in-commas.csv": (
        "Image Index,x\na.png,0.5,,\nb.png,1.5,,\n",
        "Image Index,x",
        [("a.png", 0.5), ("b.png", 1.5)],
    ),
    "shifted.csv": ("path,text,n\na.jpg,x,1\nb.jpg,x, y,\n", None, "line 3: 4 fields, expected 3"),
    "cut-path.tsv": ("/d/a\n/d/b.wav\t16\n/d/c.wav\t32\n", None, "line 1: 1 field, expected 2"),
    "counted.txt": ("2\na.jpg 1\nb.jpg 0\n", F2, [("a.jpg", 1), ("b.jpg", 0)]),
    "celeba.txt": (
        "2\n5_o_Clock_Shadow Bald \n1.jpg -1  1\n2.jpg  1 -1\n",
        "f0,5_o_Clock_Shadow,Bald",
        [("1.jpg", -1, 1), ("2.jpg", 1, -1)],
    ),
    "celeba-boxes.txt": (
        "2\nimage_id x_1 y_1\n1.jpg    95  71\n2.jpg    72  94\n",
        "image_id,x_1,y_1",
        [("1.jpg", 95, 71), ("2.jpg", 72, 94)],
    ),
    "r.csv": (
        '"path","n"\n"1","a.jpg",3\n"2","b.jpg",4\n',
        "f0,path,n",
        [(1, "a.jpg", 3), (2, "b.jpg", 4)],
    ),
    "name-missing.csv": ("path,id\na.jpg,3,5\nb.jpg,4,6\n", None, "line 2: 3 fields, expected 2"),
    "pixels.csv": ("label,1x1,1x2\n5,0,9\n", "label,1x1,1x2", [(5, 0, 9)]),
    "pandas-series.csv": ("0\na.jpg\nb.jpg\n", "0", [("a.jpg",), ("b.jpg",)]),
    "classes.txt": ("video\nradio\ntraffic light\n", None, "header=True or header=False"),
    "short-prompt.txt": ("city photo\na red car\n", None, "header=True or header=False"),
    "repeats.csv": ("cat\ndog\ncat\n", "f0", [("cat",), ("dog",), ("cat",)]),
    "silent-first.txt": (
        "my clip|\nclip_2|go on\nclip_3|stop\n",
        None,
        "header=True or header=False",
    ),
    "title-and-gap.csv": ("Pet report,\n,\na.jpg,1\n", F2, [("a.jpg", 1)]),
    "named-prompts.txt": ("prompt\na cat\n", "prompt", [("a cat",)]),
    "unknown-first.csv": ("ant,unknown\nbee,3\nfly,4\n", None, "header=True or header=False"),
    "counting.txt": ("3 dogs on a beach\n2 cats asleep\n", None, "delimiter="),
    "numbered.txt": ("1 sea lion\n2 red fox\n", F2, [(1, "sea lion"), (2, "red fox")]),
    "styles.txt": ("4k photo\n35mm film still\n", "f0", [("4k photo",), ("35mm film still",)]),
    "tag-lists.txt": (
        "1girl, hat\n2boys, sea, sun\n",
        "f0",
        [("1girl, hat",), ("2boys, sea, sun",)],
    ),
    "choices.txt": ("{red|tan} car\na {b|c}\n", "f0", [("{red|tan} car",), ("a {b|c}",)]),
    "audioset.csv": (
        "# Segments created today\n# num_ytids=2, num_segs=2, num_labels=3\n"
        '# YTID, start_seconds, labels\n--PJHx1, 30.000, "/m/09,/t/dd"\n--ZhevV, 50.000, "/m/01"\n',
        "YTID,start_seconds,labels",
        [("--PJHx1", 30.0, "/m/09,/t/dd"), ("--ZhevV", 50.0, "/m/01")],
    ),
    "space-before-quote.csv": (
        'a.jpg,1, "a cat, asleep"\nb.jpg,2, "a dog"\n',
        F3,
        [("a.jpg", 1, "a cat, asleep"), ("b.jpg", 2, "a dog")],
    ),
    "leading-spaces.csv": ("path,text\na.wav, Hello\n", "path,text", [("a.wav", " Hello")]),
    "scepter.jsonl": (
        'a.jpg#;#"a cat"\nb.jpg#;#a dog; wet, cold\n',
        F2,
        [("a.jpg", '"a cat"'), ("b.jpg", "a dog; wet, cold")],
    ),
    "bars.txt": (
        "a.wav|Yes, sir\nb.wav|No, sir\n",
        F2,
        [("a.wav", "Yes, sir"), ("b.wav", "No, sir")],
    ),
    "tags.csv": ("a.jpg,x|y\nb.jpg,y|z\n", F2, [("a.jpg", "x|y"), ("b.jpg", "y|z")]),
    "decimal-commas.csv": ("a.jpg;1,5\nb.jpg;2,5\n", F2, [("a.jpg", 1.5), ("b.jpg", 2.5)]),
    "urls.txt": (
        "https://x.org/w_3,h_2/a.jpg\nhttps://x.org/w_5,h_4/b.jpg\n",
        "f0",
        [("https://x.org/w_3,h_2/a.jpg",), ("https://x.org/w_5,h_4/b.jpg",)],
    ),
    "urls.csv": (
        "url\nhttp://x.org/a?s=1,2\nhttp://x.org/b\nhttp://x.org/c,d,e\n",
        "url",
        [("http://x.org/a?s=1,2",), ("http://x.org/b",), ("http://x.org/c,d,e",)],
    ),
    "url-labels.txt": (
        "http://x.org/a.jpg,cat\nhttp://x.org/b.jpg,dog\n",
        F2,
        [("http://x.org/a.jpg", "cat"), ("http://x.org/b.jpg", "dog")],
    ),
    "prompts.txt": (
        'a cat, asleep\n"a dog"\n3 birds, red, small\n',
        "f0",
        [("a cat, asleep",), ('"a dog"',), ("3 birds, red, small",)],
    ),
    "files.txt": ("my pics/a.jpg\nmy pics/b.jpg\n", "f0", [("my pics/a.jpg",), ("my pics/b.jpg",)]),
    "pandas.csv": (",path\n0,a.jpg\n1,b.jpg\n", "f0,path", [(0, "a.jpg"), (1, "b.jpg")]),
    "pandas-unnamed.csv": ("0,1\na.jpg,3\nb.jpg,4\n", "0,1", [("a.jpg", 3), ("b.jpg", 4)]),
    "savetxt.csv": ("# width,height\n1,2\n", "width,height", [(1, 2)]),
    "numbered.csv": ("#,name\n1,ant\n2,bee\n", "#,name", [(1, "ant"), (2, "bee")]),
    "hash-first.csv": ("#1.jpg,cat\n#2.jpg,dog\n", F2, [("#1.jpg", "cat"), ("#2.jpg", "dog")]),
    "hashtags.csv": (
        "#sun day,a.jpg\nrain,b.jpg\n",
        F2,
        [("#sun day", "a.jpg"), ("rain", "b.jpg")],
    ),
    "hash-space.csv": (
        "# 1 fan,a.jpg\nrain,b.jpg\n",
        F2,
        [("# 1 fan", "a.jpg"), ("rain", "b.jpg")],
    ),
    "hash-under-header.csv": ("tag,n\n# a,1\n#b,2\n", "tag,n", [("# a", 1), ("#b", 2)]),
    "comment.txt": ("# made by a.py\na.jpg 1\nb.jpg 2\n", F2, [("a.jpg", 1), ("b.jpg", 2)]),
    "missing-first.csv": ("a.jpg,NA\nb.jpg,3\n", F2, [("a.jpg", None), ("b.jpg", 3)]),
    "empty-first.csv": ("a.jpg,\nb.jpg,cat\n", F2, [("a.jpg", ""), ("b.jpg", "cat")]),
    "letter-id.csv": ("abcDEFgh,3\nab1DEFgh,4\n", F2, [("abcDEFgh", 3), ("ab1DEFgh", 4)]),
    "foreign.csv": ("bild,größe\na.jpg,3\n", "bild,größe", [("a.jpg", 3)]),
    "odd-names.csv": (
        "path,path,__row__, size \na.jpg,b.jpg,1,2\n",
        "path,path_2,row,size",
        [("a.jpg", "b.jpg", 1, 2)],
    ),
    "brackets.tsv": ('["a"]\tx.jpg\n["b"]\ty.jpg\n', F2, [('["a"]', "x.jpg"), ('["b"]', "y.jpg")]),
    "inches.csv": (
        'path,text\na.jpg,"x, y"\nb.jpg,a 5" nail\n',
        "path,text",
        [("a.jpg", "x, y"), ("b.jpg", 'a 5" nail')],
    ),
    "padded-title.csv": ("Pet report,,\n,,\na.jpg,1,x\n", F3, [("a.jpg", 1, "x")]),
    "half-padded.csv": (
        'a.jpg, 1, x\nb.jpg, 2,"y, z"\n',
        F3,
        [("a.jpg", 1, "x"), ("b.jpg", 2, "y, z")],
    ),
    "totals.csv": (PETS_CSV + "c.jpg,3,x\nTotal,6,\n", None, "line 5: .*row of totals"),
    "thousands.csv": ("width;height\n512;1\n1.024;2\n", None, "types={'width': 'float'}"),
    "all-words.csv": ("cat,animal\noak,plant\n", None, "header=True or header=False"),
    "url-or-label.txt": ("http://x.org/a,b\nhttp://x.org/c,d\n", None, "delimiter="),
    "id-or-name.txt": ("IMG_1 copy.jpg\nIMG_2 copy.jpg\n", None, "delimiter="),
    "swallowed.txt": ('a.wav|"Go\nb.wav|away"\nc.wav|he said\n', None, "quoting='none' for 3"),
    "unquoted.csv": ("path,text\na.jpg,x, y\nb.jpg,x, z\n", None, "line 2: 3 fields, expected 2"),
    "short-first.csv": ("a.jpg\nb.jpg,1\nc.jpg,2\n", None, "line 1: 1 field, expected 2"),
    "cut-off.csv": ('"path","text"\n"a.jpg","x"\n"b.jpg","y', None, "line 3: a quote opens"),
    "header-only.csv": ("path,caption\n", None, "only a header"),
    "empty.csv": ("", None, "no records"),
    "blank.csv": ("\ufeff\n \n", None, "no records"),
    "latin.csv": ("path,text\na.jpg,café\n".encode("cp1252"), None, "line 2.*UTF-8.*encoding="),
    "book.csv": (b"PK\x03\x04\x14\x00", None, "Excel workbook"),
    "packed.csv": (bz2.compress(b"a,b\n"), None, "not by gzip or zstd"),
    "cut.csv.gz": (gzip.compress(PETS_CSV.encode() * 99)[:-20], None, "cut-off gzip"),
    "pointer.csv": ("version https://git-lfs.github.com/spec/v1\n", None, "git lfs pull"),
    "xet.csv": ("# xet version 0\nfilesize = 9\nhash = 'ab'\n", None, "a Xet pointer"),
    "xet.jsonl": ("\ufeff# xet version 0\r\nfilesize = 9\r\n", None, "a Xet pointer"),
    "annex.tsv": ("/annex/objects/SHA256E-s9--ab.tsv\n", None, "git annex get"),
    "link.tsv": ("../.git/annex/objects/x/y/MD5E-s9--ab.tsv", None, "git annex get"),
    "a.csv.dvc": ("outs:\n- md5: ab\n  size: 9\n", None, "dvc pull"),
    "missing.csv": ("404: Not Found", None, "a failed download"),
    "page.csv": ("<!DOCTYPE html>\n<html>\n", None, "HTML"),
    "tokens.bin": (b"A\0y(>;MJ\xb0\x03\n\0" * 40, None, "not text.*format='tokens:uint16'"),
    "a.tfrecord-00001-of-00002": (b"\x09\0\0\0", None, "TFRecord is not read"),
    "examples": (b"\x50\0\0\0\0\0\0\0crc!\n\x4e\n\x05label", None, "TFRecord is not read"),
    "examples.gz": (gzip.compress(b"\x50\0\0\0\0\0\0\0crc!\n\x4e\n\x05label"), None, "TFRecord"),
    "shard.00000.mds": (b"\2\0\0\0", None, "MDS"),
    "index.json": ('{"shards": [{"column_encodings": ["str"]}]}', None, "MDS"),
    "boxes.xml": ("<a><name>x</name></a>", None, "XML is not read"),
    "boxes": ("<a>\n\t<name>x</name>\n</a>\n", None, "XML is not read"),
    "book.xlsx.csv": (b"PK\x03\x04\x14\x00[Content_Types].xml..xl/workbook", None, "a workbook"),
    "marked.txt": ("<s> a cat\n<b> no\n", "f0", [("<s> a cat",), ("<b> no",)]),
    "across-blanks.conll": ('a\tO\n"\tO\n\nb\tO\n\n"\tO\n', None, "'csv' for 2 .*'none' for 4"),
    "beside-quoting.csv": (
        'a.jpg,"x, y"\nb.jpg,"Go\nc.jpg,on\nd.jpg,now"\n',
        None,
        "quoting='csv' for 2 records, or quoting='none', ragged=True for 4",
    ),
    "poems.csv": (
        'a.jpg,"x, y"\nb.jpg,"Go\non, now"\n',
        F2,
        [("a.jpg", "x, y"), ("b.jpg", "Go\non, now")],
    ),
    "trees.conllu": (
        '# id = 1\n# text = "Go, on\n1\t"\t"\tP\n2\tGo\tgo\tV\n\n# id = 2\n1\ta\ta\tD\n',
        "f0,f1,f2,f3",
        [(1, '"', '"', "P"), (2, "Go", "go", "V"), (1, "a", "a", "D")],
    ),
    "lemmas.conllu": (
        '# id = 1\n1\t“\t"\tP\n\n# id = 2\n# text = a”\n1\ta\ta\tD\n2\t”\t"\tP\n',
        None,
        "quoting='none' for 3",
    ),
    "speech.tsv": ('a.wav\tgo on\nb.wav\t"Stop."\nc.wav\tno\n', None, "quoting='none' to keep"),
    "speech.csv": ('a.wav,go on\nb.wav,"Stop."\n', None, "quoting='none' to keep"),
    "nulls.csv": ('"n","text"\n1,"cat"\n2,\n3,\n', "n,text", [(1, "cat"), (2, ""), (3, "")]),
    "talk.stm": (
        ';; LABEL "O"\n;;\nen_1 A 0.5 1.5 <o,f0,male> go on\n;; next\n'
        "en_1 B 1.5 2.5 <o,f0,male> on\n",
        F2,
        [("en_1", "A 0.5 1.5 <o,f0,male> go on"), ("en_1", "B 1.5 2.5 <o,f0,male> on")],
    ),
    "words.ctm": (
        ";; made by hand\nen_1 0.5 0.25 go\n;; a pause\nen_1 1.5 0.5 on\n",
        "f0,f1,f2,f3",
        [("en_1", 0.5, 0.25, "go"), ("en_1", 1.5, 0.5, "on")],
    ),
    "only-decimals.csv": ("0,5;1,25;2,0\n1,5;2,25;3,0\n", F3, [(0.5, 1.25, 2.0), (1.5, 2.25, 3.0)]),
    "like-utf-16.bin": (b"\xff\xfe" + b"\x41\x4e\x0a\0" * 40, None, "format='tokens:uint16'"),
    "like-gzip.bin": (b"\x1f\x8b\x41\x4e" * 40, None, "format='tokens:uint16'"),
    "train.ds": (b"A\0y(>;MJ\xb0\x03\n\0" * 40, None, "not text.*format='tokens:uint16'"),
    "pets.bin": (PETS_CSV, "path,n,caption", PETS),
    "talk.srt": ("1\n00:00:01,000 --> 00:00:02,500\nGo on\n", None, "subtitles is not read"),
    "train.yaml": ("- {duration: 3.5, wav: a.wav}\n", None, "YAML is not read"),
    "commented": ("<!-- boxes -->\n<a>x</a>\n", None, "XML is not read"),
    "one-column.csv": ('text\n"a, b"\nc d\n', "text", [("a, b",), ("c d",)]),
    "edges.txt": ("% sym\n% 3 2 2\n1 2\n2 3\n", F2, [(1, 2), (2, 3)]),
    "matrix.mtx": ("%%MatrixMarket real\n%\n1 2 0.5\n2 3 1.5\n", F3, [(1, 2, 0.5), (2, 3, 1.5)]),
    "percent-list.txt": ("% made by a.m\na.jpg\nb.jpg\n", "f0", [("a.jpg",), ("b.jpg",)]),
    "percent-labels.txt": ("% made by hand\na.jpg 1\nb.jpg 2\n", F2, [("a.jpg", 1), ("b.jpg", 2)]),
    "percent-prompts.txt": ("% of all cats\na dog\n", "f0", [("% of all cats",), ("a dog",)]),
    "percent-header.csv": ("% made by a.m\ncaption\na big dog\n", "caption", [("a big dog",)]),
    "percent-token.txt": ("%\nthe\nof\n", "f0", [("%",), ("the",), ("of",)]),
    "percent-column.csv": ("% right\n1.5\n2.5\n", "% right", [(1.5,), (2.5,)]),
    "morse.txt": ("-.- .-\n--- --\n...\n", "f0", [("-.- .-",), ("--- --",), ("...",)]),
    "percents.csv": ("% one\na.jpg,1\n% two\nb.jpg,2\n", F2, [("a.jpg", 1), ("b.jpg", 2)]),
    "sections.txt": (
        "# cats\na.jpg\n# dogs\nb.jpg\nc.jpg\n",
        "f0",
        [("a.jpg",), ("b.jpg",), ("c.jpg",)],
    ),
    "sections.lst": ("% cats\na.jpg 1\n% dogs\nb.jpg 2\n", F2, [("a.jpg", 1), ("b.jpg", 2)]),
    "symbols.tsv": ("% by count\nword\tcount\nof\t1\n%\t2\n", "word,count", [("of", 1), ("%", 2)]),
    "percent-name.csv": ("% right,bild\n5,a.jpg\n", "% right,bild", [(5, "a.jpg")]),
    "percent-path.txt": ("%20a.jpg 1\nb.jpg 2\n", F2, [("%20a.jpg", 1), ("b.jpg", 2)]),
    "percent-format.txt": ("%d files left\nno files\n", "f0", [("%d files left",), ("no files",)]),
    "words.md": ("| Tier | Art |\n|-|:-:|\n| Katze | gross |\n", "Tier,Art", [("Katze", "gross")]),
    "ruled.txt": ("path   n\n-----  -\na.jpg  1\n", "path,n", [("a.jpg", 1)]),
    "dashes.txt": ("path|note\n-|-\na.jpg|x\n", "path,note", [("-", "-"), ("a.jpg", "x")]),
    "odd-name.txt": ("Beschreibung\n" + "eine Katze\n" * 5, None, "header=True or header=False"),
    "noise": (bytes(range(1, 256)) * 4, None, "not text"),
}

SAME_AS_PETS = {
    "crlf": PETS_CSV.replace("\n", "\r\n"),
    "cr": PETS_CSV.replace("\n", "\r"),
    "cr-cr-lf": PETS_CSV.replace("\n", "\r\r\n"),
    "no final newline": PETS_CSV.rstrip(),
    "blank lines": "\n" + PETS_CSV.replace("\n", "\n  \n\n"),
    "bom": "\ufeff" + PETS_CSV,
    "utf-16": PETS_CSV.encode("utf-16"),
    "utf-32": PETS_CSV.encode("utf-32"),
    "gzip": gzip.compress(PETS_CSV[:20].encode()) + gzip.compress(PETS_CSV[20:].encode()),
    "gzip of utf-16": gzip.compress(PETS_CSV.encode("utf-16")),
    "zstd": pa.compress(PETS_CSV.encode(), "zstd", asbytes=True),
    "semicolons": PETS_CSV.replace(",", ";"),
    "tabs": PETS_CSV.replace(",", "\t"),
    "bars": PETS_CSV.replace(",", " | "),
    "scepter": PETS_CSV.replace(",", "#;#"),
    "comma-space": PETS_CSV.replace(",", ", "),
    "excel hint": "sep=;\n" + PETS_CSV.replace(",", ";"),
    "title": "Pets, by size\n\n" + PETS_CSV,
    "padded title": "Pet report,,\n,,\n" + PETS_CSV,
    "comments": "# Exported: 2024-01-02\n# one, two, three\n" + PETS_CSV,
    "underlined title": "Pet report\n----------\n" + PETS_CSV,
    "markdown": "# Pets\n\n| path | n | caption |\n| :--- | --: | --- |\n"
    "| a.jpg | 1 | a cat |\n| b.jpg | 2 | two dogs |\n",
    "groups": "Details,,Values\n" + PETS_CSV,
    "units": PETS_CSV.replace("a.jpg", ",pets,\na.jpg"),
    "trailing delimiter": PETS_CSV.replace("\n", ",\n"),
    "bare delimiters": PETS_CSV + ",,\n,,\n",
    "joined files": PETS_CSV.replace("b.jpg", "\ufeffpath,n,caption\nb.jpg"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_read_rightly_without_flags_or_refused_by_cause(read, name):
    content, fields, expected = FILES[name]
    if fields is None:
        with pytest.raises(ManifestError, match=expected):
            read.text(content, name)
    else:
        result = read.text(content, name)
        assert (",".join(result.names), result.rows) == (fields, expected)


@pytest.mark.parametrize("name", ["pets.csv", "pets"])
@pytest.mark.parametrize("form", SAME_AS_PETS)
def test_the_way_a_table_was_saved_does_not_change_it(read, form, name):
    result = read.text(SAME_AS_PETS[form], name)
    assert (result.names, result.rows) == (["path", "n", "caption"], PETS)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
def test_wide_text_without_a_mark_is_not_guessed_but_the_advice_reads_it(read, encoding):
    content = PETS_CSV.encode(encoding)
    with pytest.raises(ManifestError, match=f"is not text.*encoding='{encoding}'"):
        read.text(content)
    with pytest.raises(ManifestError, match=f"no byte-order mark.*encoding='{encoding}'"):
        read.text(content, encoding=encoding[:6])
    assert read.text(content, encoding=encoding).rows == PETS


def test_a_mark_overrules_the_encoding_that_was_given(read):
    assert read.text(PETS_CSV.encode("utf-16"), encoding="cp1252").rows == PETS


@pytest.mark.parametrize("piece_bytes", [20_000, 1 << 20])
@pytest.mark.parametrize("delimiter", ["\t", ","])
def test_a_late_quote_that_swallows_sentences_stops_the_build(read, piece_bytes, delimiter):
    sentence = f"a{delimiter}O\nboat{delimiter}O\n\n"
    content = f'"{delimiter}O\n'.join([sentence * 9000, sentence * 3, sentence])
    with pytest.raises(ManifestError, match="quoting='none' for 18,010"):
        read.text(content, header=False, piece_bytes=piece_bytes)


def test_notes_say_what_was_detected_and_warnings_what_was_skipped(read):
    content = "Pet report\n" + PETS_CSV.replace(",", ";") + ";;\n"
    result = read.text(gzip.compress(content.encode("utf-16")), "p.gz")
    assert result.scan.notes == ["p.gz: text delimited by semicolons, a header, gzip, utf-16"]
    assert result.scan.warnings == [
        "p.gz: skipped 1 line above the records, from 'Pet report'",
        "p.gz: skipped 1 row of bare delimiters",
    ]


@pytest.mark.parametrize(
    ("name", "options", "rows"),
    [
        ("all-words.csv", {"header": True}, [("oak", "plant")]),
        ("all-words.csv", {"header": False}, [("cat", "animal"), ("oak", "plant")]),
        ("all-words.csv", {"fields": "x,y"}, [("cat", "animal"), ("oak", "plant")]),
        ("id-or-name.txt", {"delimiter": "none"}, [("IMG_1 copy.jpg",), ("IMG_2 copy.jpg",)]),
        ("id-or-name.txt", {"delimiter": "space"}, [("IMG_1", "copy.jpg"), ("IMG_2", "copy.jpg")]),
        ("swallowed.txt", {"quoting": "csv"}, [("a.wav", "Go\nb.wav|away"), ("c.wav", "he said")]),
        (
            "swallowed.txt",
            {"quoting": "none"},
            [("a.wav", '"Go'), ("b.wav", 'away"'), ("c.wav", "he said")],
        ),
        (
            "unquoted.csv",
            {"quoting": "none", "fields": "path,text"},
            [("a.jpg", "x, y"), ("b.jpg", "x, z")],
        ),
        ("latin.csv", {"encoding": "cp1252"}, [("a.jpg", "café")]),
        ("short-first.csv", {"on_error": "skip"}, [("b.jpg", 1), ("c.jpg", 2)]),
        (
            "silent-first.txt",
            {"header": False},
            [("my clip", ""), ("clip_2", "go on"), ("clip_3", "stop")],
        ),
        ("classes.txt", {"header": False}, [("video",), ("radio",), ("traffic light",)]),
        ("counting.txt", {"delimiter": "none"}, [("3 dogs on a beach",), ("2 cats asleep",)]),
    ],
)
def test_the_flag_that_an_error_names_settles_it(read, name, options, rows):
    assert read.text(FILES[name][0], name, **options).rows == rows


@pytest.mark.parametrize("piece_bytes", [1 << 20, 20_000])
def test_a_late_stray_quote_makes_all_quotes_text(read, piece_bytes):
    texts = ['"Yes."', *["plain words"] * 9000, '"Go, he said', "more", 'and "went" off']
    content = "".join(f"{n}.wav|{text}\n" for n, text in enumerate(texts))
    result = read.text(content, piece_bytes=piece_bytes)
    assert [row[1] for row in result.rows] == texts
    assert "quotes are text" in result.notes


def test_a_late_quoted_delimiter_makes_quotes_quoting(read):
    content = 'a.jpg,5" nail\n' + "b.jpg,plain words\n" * 9000 + 'c.jpg,"x, y"\n'
    rows = read.text(content).rows
    assert (rows[0], rows[-1]) == (("a.jpg", '5" nail'), ("c.jpg", "x, y"))


@pytest.mark.parametrize(
    ("delimiter", "options"),
    [("#;#", {}), ("#;#", {"quoting": "none"}), (",", {"quoting": "none"}), (" ", {})],
)
def test_the_last_field_of_a_plain_list_keeps_further_delimiters(read, delimiter, options):
    rows = [("a.jpg", f'"x{delimiter}y{delimiter}z'), ("b.jpg", "x")]
    content = "".join(delimiter.join(row) + "\n" for row in rows)
    assert read.text(content, fields="path,prompt", delimiter=delimiter, **options).rows == rows


@pytest.mark.parametrize("piece_bytes", [20, 1 << 20])
def test_ragged_fills_short_rows_and_keeps_the_rest_of_long_ones(read, piece_bytes):
    content = 'path,n,text\na.jpg\nb.jpg,1,"x,\ny"\nc.jpg,2,x,  y,\nd.jpg,3,"x, y",z\n'
    result = read.text(content, ragged=True, piece_bytes=piece_bytes)
    assert [row[1:] for row in result.rows] == [
        (None, ""),
        (1, "x,\ny"),
        (2, "x,  y,"),
        (3, "x, y,z"),
    ]
    assert "fitted 1 short row and 2 long rows to 3 fields" in result.notes


def test_ragged_does_not_fill_fields_where_no_delimiter_was_found(read):
    with pytest.raises(ManifestError, match="no delimiter found"):
        read.text("a.jpg\nb.jpg\n", ragged=True, fields="path,boxes")
    result = read.text("a.jpg\nb.jpg\n", ragged=True, fields="path,boxes", delimiter="space")
    assert result.rows == [("a.jpg", ""), ("b.jpg", "")]


def test_fields_may_name_the_rows_under_a_header_that_has_more_names(read):
    assert read.text("path,n,note\na.jpg,1\nb.jpg,2\n", header=True, fields="path,n").records == [
        {"path": "a.jpg", "n": 1},
        {"path": "b.jpg", "n": 2},
    ]


def test_with_nothing_left_to_detect_every_row_is_a_record(read):
    options = {"delimiter": ",", "header": True, "quoting": "csv"}
    rows = read.text("# x, y\n,\n# x, y\n", **options).records
    assert rows == [{"# x": "", "y": ""}, {"# x": "# x", "y": " y"}]


def test_fields_rename_a_header_by_position_unless_they_are_its_own_names(read):
    renamed = read.text(PETS_CSV, fields="img,count,text")
    assert (renamed.names, renamed.rows) == (["img", "count", "text"], PETS)
    with pytest.raises(ManifestError, match="header=True or header=False"):
        read.text("ant,big\nb.jpg,3\nc.jpg,4\n", fields="x,y")
    with pytest.raises(ManifestError, match="header=True or header=False"):
        read.text("city,location\ncat,animal\n", fields="x,y")
    assert read.text(PETS_CSV, fields="n,caption,path").records[0]["path"] == "a.jpg"
    with pytest.raises(ManifestError, match=r"columns=\['path', 'caption'\]"):
        read.text(PETS_CSV, fields="path,caption")
    with pytest.raises(ManifestError, match=r"has 2 fields .* but `fields` names 3"):
        read.text("a.jpg,1\n", fields="x,y,z")
