# Sends the rows in doubt to a sheet, and takes the answers in checked/ back as references.
task: label
model: {name: HuggingFaceTB/SmolLM2-360M-Instruct}
input:
  path: examples/cascade/reviews.csv
  id_column: id
  query: |
    SELECT id, text, coalesce(checked, nullif(known, '')) AS known
    FROM input LEFT JOIN (
      SELECT id, last(trim(checked)) AS checked FROM 'examples/review/checked/*.xlsx'
      WHERE trim(checked) <> '' GROUP BY id
    ) USING (id)
    ORDER BY id
prompt:
  template: |-
    Review: {{ text }}
    Is this review Positive or Negative? Reply with one word.
label:
  choices: [Positive, Negative]
  reference_column: known
  calibrate: prior
  target_precision: 0.7  # a small model and 40 references cannot show more
output: {path: out/review/labels}
export:
  - path: out/review/to_check.xlsx
    query: |
      SELECT id, text, predicted_label, round(confidence::DOUBLE, 2) AS confidence, '' AS checked FROM output
      WHERE needs_review AND nullif(known, '') IS NULL
      ORDER BY hash(id)
  - path: out/review/final.csv
    query: |
      SELECT id, text, coalesce(nullif(known, ''), CASE WHEN NOT needs_review THEN predicted_label END) AS label
      FROM output
