"""A private nats-server with JetStream."""

from apportion_cli.local import programs
from apportion_cli.local.access import USER, write_private
from apportion_cli.local.server import Server


class NatsServer(Server):
    name = "nats"
    usual_port = 4222

    @property
    def url(self) -> str:
        return self.access.url("nats", self.address)

    def _spawn(self) -> None:
        self.data.mkdir(mode=0o700, exist_ok=True)
        configuration = self.data / "server.conf"
        write_private(configuration, f'authorization {{user: "{USER}", password: "{self.access.password}"}}')
        address = ["--addr", self.address, "--port", str(self.access.port)]
        self.child.start(
            [programs.nats_server(), "--config", configuration, *address, "--jetstream", "--store_dir", self.data]
        )

    def _is_ready(self) -> bool:
        return "Listening for client connections" in self.child.output()
