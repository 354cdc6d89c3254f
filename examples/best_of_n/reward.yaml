# In place of judge.yaml: a reward model scores each answer, and the best of each question is exported.
task: classify
model: {name: Skywork/Skywork-Reward-V2-Qwen3-0.6B}
input:
  path: out/best_of_n/answers
  id_column: [id, sample]
  query: |
    SELECT id, sample_index AS sample,
      [{role: 'user', content: question}, {role: 'assistant', content: generated_text}] AS messages
    FROM input
    WHERE finish_reason = 'stop'
output: {path: out/best_of_n/rewards, removed_rows: move}
export:
  path: out/best_of_n/best.jsonl
  query: |
    SELECT messages FROM output
    WHERE error IS NULL
    QUALIFY row_number() OVER (PARTITION BY id ORDER BY score DESC, sample) = 1
    ORDER BY id
