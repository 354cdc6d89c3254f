# Summarises each piece of each document. whole.yaml joins those summaries.
model: {name: HuggingFaceTB/SmolLM2-1.7B-Instruct}
input:
  path: examples/long_documents/documents.jsonl
  id_column: id
  chunk: {column: text, tokens: 150}  # these documents are short; for real ones, start with 2000
prompt:
  template: "Summarise this part of a document in two sentences.\n\n{{ text }}"
decoding: {max_new_tokens: 100}
output: {path: out/long_documents/pieces}
