# Makes one summary of each document from those of its pieces.
model: {name: HuggingFaceTB/SmolLM2-1.7B-Instruct}
input:
  path: out/long_documents/pieces
  id_column: id
  query: |
    SELECT id, CASE WHEN count(error) = 0 THEN list(generated_text ORDER BY chunk_index) END AS notes
    FROM input GROUP BY id ORDER BY id
prompt:
  template: "These notes cover one document, in order. Summarise it in three sentences.\n\n{{ notes | join('\\n') }}"
decoding: {max_new_tokens: 150}
output: {path: out/long_documents/whole}
