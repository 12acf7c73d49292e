"""Descriptions of the contracts for other tools: JSON Schema and AsyncAPI. `apportion schema` prints them.

They are generated from the models in the package `apportion`, so a new field needs no change here.

    editor.py     the cluster file's schema, for editors
    asyncapi.py   the NATS API
    models.py     the schemas of the models, which both use
    amounts.py    the schemas of amounts and durations, which pydantic cannot derive
"""
