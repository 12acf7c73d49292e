"""Operating a cluster: its processes, its servers, its credentials and its backups.

launcher.py            runs one service in this process
supervisor.py          starts a whole cluster and keeps it running, for `up`
temporary_cluster.py   the same in a temporary home, for `demo` and `bench`
child_process.py       one supervised process, with its log
servers/               the private Postgres and NATS
auth/                  stored credentials, NATS's users and TLS certificates
issuing.py             issues and revokes credentials, and tells NATS
issuer.py              does that for admins on other machines, and when a credential expires
issuer_client.py       the `credential` commands, which use one or the other
provisioning.py        the secrets of a cluster that `up` does not start
provisioned.py         what provisioning has made, as against what an admin has changed
backup/                `backup` and `restore`
doctor/                `doctor`
demo/                  `demo` and `demo --load`
"""
