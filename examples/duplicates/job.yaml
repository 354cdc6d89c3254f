# Embeds each ticket, and exports the pairs that say nearly the same.
task: embed
model: {name: sentence-transformers/all-MiniLM-L6-v2}
input: {path: examples/duplicates/tickets.csv, id_column: id}
prompt: {column: text, truncate: text}
output: {path: out/duplicates/embeddings}
export:
  path: out/duplicates/pairs.csv
  query: |
    SELECT a.id, a.text, b.id AS other_id, b.text AS other_text,
      list_cosine_similarity(a.embedding, b.embedding) AS similarity
    FROM output a JOIN output b ON a.id < b.id
    WHERE similarity > 0.7
    ORDER BY similarity DESC
