"""The agent's end of the streams with which clients enter jobs and reach their ports.

server.py     takes the ledger's word for who may come in, and bounds how many do
commands.py   joins a stream to a terminal or pipes, which the job's shim provides
ports.py      joins a stream to a connection to one of the job's ports
"""
