"""A run's rounds: going on from what is saved, tracking, and keeping the last and the best checkpoint."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from bench._util.progress import Progress
from bench._util.seeding import seeded
from bench.core.defence import Server, Tensors
from bench.records.record import Round
from bench.runs.environment import environment
from bench.runs.store import Kept, State, Store, Trained, Which
from bench.runs.tracking import Tracker, best_round
from bench.training.federation import Federation


@dataclass
class Training:
    """Only the holder of the store's training lock may use this."""

    federation: Federation
    tracker: Tracker | None
    store: Store
    progress: Progress

    def run(self, shorter_runs: Iterable[Store], on_round: Callable[[Round], None]) -> Trained:
        """Goes on from the saved state or else, if it can, from the end of one of `shorter_runs`."""
        self.store.sweep()
        rounds = self.federation.settings.rounds
        first = State(self.federation.start())  # Also when resuming: a defence's setup may prepare the model.
        state = self.store.load_state(self.federation.model.device) or self._extend(shorter_runs) or first
        for entry in state.history:
            on_round(entry)
        with self.progress.task("training", rounds, state.server.round) as advance:
            while state.server.round < rounds:
                self._run_round(state)
                self.store.save_state(state)
                on_round(state.history[-1])
                advance(1)
        return self._finish(state)

    def _extend(self, shorter_runs: Iterable[Store]) -> State | None:
        for store in shorter_runs:
            state = store.load_state(self.federation.model.device)
            if state is None:
                continue
            if state.depends_on_length:
                self.progress.say(
                    f"{store.folder} is not extended: its training may depend on the number of rounds."
                )
                continue
            last = state.history[-1]
            if self.tracker and not self.tracker.is_due(last.round):
                # It was tracked only for being the last.
                state.history[-1] = Round(
                    round=last.round, loss=last.loss, seconds=last.seconds, bytes_sent=last.bytes_sent
                )
            self.progress.say(f"Going on from round {last.round} of {store.folder}.")
            return state
        return None

    def _run_round(self, state: State) -> None:
        server = state.server
        entry = self.federation.run_round(server)
        state.history.append(entry)
        state.depends_on_length |= self.federation.depends_on_length
        server.weights = _as_if_loaded(server.weights)
        server.state = _as_if_loaded(server.state)
        if self.tracker is None:
            return
        is_due = self.tracker.is_due(server.round)
        if is_due or server.round == self.federation.settings.rounds:
            self._deploy(server)
            self.tracker.track(entry)
        if is_due and best_round(state.history) == server.round:
            state.best = _as_if_loaded(self.federation.model.shared())

    def _finish(self, state: State) -> Trained:
        model, last_round = self.federation.model, state.server.round
        self._deploy(state.server)
        last = Kept(round=last_round, weights_hash=self.store.save_checkpoint(model, "last"))
        kept: dict[Which, Kept] = {}
        if best := best_round(state.history):
            if best != last_round:
                model.load_shared(state.best)
            kept["last"] = last
            kept["best"] = Kept(round=best, weights_hash=self.store.save_checkpoint(model, "best"))
        trained = Trained(
            weights_file=model.weights_file,
            weights_hash=last.weights_hash,
            history=state.history,
            environment=environment(self.federation.settings.modality),
            kept=kept,
        )
        self.store.mark_trained(trained)
        return trained

    def _deploy(self, server: Server) -> None:
        with seeded(self.federation.seed, "deploy", server.round):
            self.federation.model.load_shared(self.federation.defence.deploy(server))


def _as_if_loaded(tensors: Tensors) -> Tensors:
    """Sums round differently in another memory layout, so a run that goes on must match one that resumes."""
    return {
        name: each.detach().clone(memory_format=torch.contiguous_format) for name, each in tensors.items()
    }
