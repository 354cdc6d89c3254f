# Second of two jobs: a larger model judges the first one's output. `prefix` keeps their columns apart.
task: label
model: {name: HuggingFaceTB/SmolLM2-1.7B-Instruct}
input: {path: out/answers}
prompt:
  template: |-
    Is this answer correct? Reply Yes or No.
    Question: {{ text }}
    Answer: {{ generated_text }}
label: {choices: [Yes, No]}
output: {path: out/judged, prefix: judge_}
