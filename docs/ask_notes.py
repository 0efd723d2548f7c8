"""Answers a question about a folder of notes: python ask_notes.py FOLDER QUESTION"""

import os
import sys
from pathlib import Path

import numpy as np
import webencodings
from openai import OpenAI

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
WRITER = "HuggingFaceTB/SmolLM2-135M-Instruct"

folder, question = Path(sys.argv[1]), sys.argv[2]
client = OpenAI(base_url=os.getenv("OPENAI_BASE_URL", "http://127.0.0.1:8080/v1"), api_key="none")

notes = [
    webencodings.decode(path.read_bytes(), "utf-8")[0].replace("\r\n", "\n")
    for path in sorted(folder.rglob("*.md"))
]
passages = [part.strip() for note in notes for part in note.split("\n\n") if part.strip()]
response = client.embeddings.create(
    model=ENCODER, input=[question, *passages], extra_body={"truncate": True}
)
asked, *vectors = (item.embedding for item in response.data)
# The vectors have a length of 1, so a dot product is a cosine.
nearest = np.argsort(np.dot(vectors, asked))[-2:]
context = "\n".join(passages[index] for index in nearest)

prompt = f"{context}\n\nAnswer from the notes above. {question}"
reply = client.chat.completions.create(
    model=WRITER, messages=[{"role": "user", "content": prompt}], temperature=0, max_tokens=100
)
print(reply.choices[0].message.content)
