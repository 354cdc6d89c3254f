# docs/walkthrough.md explains this job. It reads test.csv and categories.json of PolyAI's Banking77.
task: label
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
input:
  path: banking77/test.csv
  id_column: id
  query: |  # every second message, and the label of every fourth
    SELECT row_number() OVER () AS id, text, category, if(id % 4 = 0, category, NULL) AS known
    FROM input QUALIFY id % 2 = 0
label:
  choices: banking77/categories.json
  reference_column: known
  calibrate: references
  target_precision: 0.7
sweep:
  prompt.template:
    listed: "Intents: {{ choices | join(', ') }}\n\nMessage: {{ text }}\nReply with its intent."
    topic: "A bank's customer writes: {{ text }}\nName the topic in a few words, joined by underscores."
    file_name: "Turn this into a short snake_case file name: {{ text }}"
output: {path: out/intents}
export:
  path: out/review-{run}.xlsx
  query: SELECT id, text, predicted_label, confidence, '' AS checked FROM output WHERE needs_review AND known IS NULL
