"""The name of the file in a gateway's data folder that both `raygate up` and a backup know."""

CONFIG_FILE = "config.yaml"
