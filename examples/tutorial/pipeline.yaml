timeout: 10m
steps:
  measure: {command: "model:measure", retries: 2}
  train: {command: "model:fit", after: [measure], each: rates.csv}
  publish: {command: "model:publish", after: [train]}
