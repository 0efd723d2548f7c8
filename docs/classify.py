"""Labels each row of a CSV file: python classify.py MODEL IN.csv COLUMN LABEL... > OUT.csv"""

import csv
import io
import sys
from pathlib import Path

import webencodings

from jmodels_cli import Model

name, path, column, *labels = sys.argv[1:]
text, _ = webencodings.decode(Path(path).read_bytes(), "utf-8", errors="strict")
reader = csv.DictReader(io.StringIO(text, newline=""), restval="")
if column not in (reader.fieldnames or ()):
    sys.exit(f"{path} has no column {column!r}; its first line has {reader.fieldnames}")
rows = list(reader)
if any(None in row for row in rows):
    sys.exit(f"a row of {path} has more fields than its first line")

question = f"Which of these is the text above: {', '.join(labels)}? Answer with that alone."
with Model.load(name) as model:
    results = model.batch([f"{row[column]}\n\n{question}" for row in rows], choices=labels)

with io.TextIOWrapper(sys.stdout.buffer, "utf-8", newline="") as output:
    writer = csv.writer(output)
    writer.writerow([*reader.fieldnames, "label", *(f"p({label})" for label in labels)])
    for row, result in zip(rows, results, strict=True):
        shares = (f"{result.choice_probabilities[label]:.4f}" for label in labels)
        writer.writerow([*(row[field] for field in reader.fieldnames), result.text, *shares])
