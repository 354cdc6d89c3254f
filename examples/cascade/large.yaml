# Runs after small.yaml, and ends in one table with every review.
task: label
model: {name: HuggingFaceTB/SmolLM2-1.7B-Instruct}
input:
  path: out/cascade/small
  id_column: id
  query: SELECT id, text FROM input WHERE needs_review
prompt:
  template: |-
    Review: {{ text }}
    Is this review Positive or Negative? Reply with one word.
label: {choices: [Positive, Negative]}
output:
  path: out/cascade/large
  removed_rows: drop  # an edited review may no longer be in doubt
export:
  path: out/cascade/reviews.parquet
  query: |
    SELECT
      id,
      small.text,
      coalesce(large.predicted_label, small.predicted_label) AS label,
      coalesce(large.confidence, small.confidence) AS confidence,
      if(large.predicted_label IS NULL, 'small', 'large') AS model
    FROM 'out/cascade/small/*.parquet' AS small
    LEFT JOIN output AS large USING (id)
    ORDER BY id
