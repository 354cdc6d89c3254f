# Runs after generate.yaml. It scores each whole answer, and exports the best of each question for fine-tuning.
task: label
model: {name: HuggingFaceTB/SmolLM2-1.7B-Instruct}
input:
  path: out/best_of_n/answers
  id_column: [id, sample]
  query: |
    SELECT id, sample_index AS sample, question, generated_text AS answer
    FROM input
    WHERE finish_reason = 'stop'
prompt:
  template: |-
    Question: {{ question }}
    Answer: {{ answer }}
    Is this answer correct? Reply Yes or No.
label: {choices: [Yes, No]}
output:
  path: out/best_of_n/judged
  removed_rows: drop  # an edited question has other answers
export:
  path: out/best_of_n/train.jsonl
  query: |
    SELECT [{role: 'user', content: question}, {role: 'assistant', content: answer}] AS messages
    FROM output
    WHERE predicted_label = 'Yes'
    QUALIFY row_number() OVER (PARTITION BY id ORDER BY confidence DESC, sample) = 1
    ORDER BY id
