"""The `bench` command. Each subcommand imports its heavy libraries only when it runs."""

from bench.cli.app import main as main
