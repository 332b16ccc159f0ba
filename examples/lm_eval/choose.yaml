include: _capitals.yaml
task: capitals_choose
output_type: multiple_choice
doc_to_choice: cities
doc_to_target: answer
metric_list:
  - metric: acc
  - metric: acc_norm
