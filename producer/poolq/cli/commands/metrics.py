"""`poolq metrics`."""

import signal

import click

from poolq.cli import options
from poolq.cli.display.terminal import say
from poolq_shared.errors import GeneralError
from poolq_shared.ledger.address import resolve_url
from poolq_shared.ledger.connection import Server


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=9808, show_default=True, help="0 picks one."
)
@options.redis_option
def metrics(host: str, port: int, redis: str | None) -> None:
    """Serve the whole fleet's Prometheus metrics, until SIGTERM or Ctrl-C."""
    from poolq.monitor.metrics import serve

    stops = {signal.SIGTERM, signal.SIGINT}
    signal.pthread_sigmask(signal.SIG_BLOCK, stops)
    try:
        port = serve(Server(resolve_url(redis)), host, port)
    except (OSError, UnicodeError) as error:
        raise GeneralError(f"cannot listen on {host}:{port}: {error}") from error
    say(f"Serving http://{host}:{port}/metrics")
    signal.sigwait(stops)
