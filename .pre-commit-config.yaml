repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, mypy and import-linter
        entry: scripts/test --session lint
        language: system
        pass_filenames: false
        files: \.(py|toml)$
