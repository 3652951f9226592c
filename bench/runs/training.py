"""A run's rounds: going on from what is saved, tracking, and keeping the last and the best checkpoint."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from bench._util.progress import Progress
from bench.records.record import Round
from bench.runs.environment import environment
from bench.runs.store import Kept, State, Store, Trained, Which
from bench.runs.tracking import Tracker, best_round
from bench.runs.watching import Watcher
from bench.training.federation import Federation, as_if_loaded


@dataclass
class Training:
    """Only the holder of the store's training lock may use this."""

    federation: Federation
    tracker: Tracker | None
    store: Store
    watcher: Watcher
    progress: Progress

    def run(self, shorter_runs: Iterable[Store], on_round: Callable[[Round], None]) -> Trained:
        """Goes on from the saved state or else, if it can, from the end of one of `shorter_runs`."""
        self.store.sweep()
        device = self.federation.model.device
        rounds = self.federation.settings.rounds
        with self.watcher.watching():  # Also when resuming: a defence's setup may prepare `self`.
            first = State(self.federation.start())
        state = self.store.load_state(device) or self._extend(shorter_runs) or first
        clients = self.federation.client_states = self.store.client_files(state, device)
        for entry in state.history:
            on_round(entry)
        with self.progress.task("training", rounds, state.server.round) as advance:
            while state.server.round < rounds:
                earlier = dict(state.clients)
                clients.round = state.server.round + 1
                with self.watcher.watching(clients.round):
                    self._run_round(state)
                self.store.save_state(state)
                clients.prune(earlier)
                on_round(state.history[-1])
                advance(1)
        trained = self._finish(state)
        clients.prune({})
        return trained

    def _extend(self, shorter_runs: Iterable[Store]) -> State | None:
        device = self.federation.model.device
        for store in shorter_runs:
            state = store.load_state(device)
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
                    **last.model_dump(include={"round", "loss", "seconds", "bytes_sent", "passes"})
                )
            self.store.client_files(state, device).copy_from(store.client_files(state, device).folder)
            self.progress.say(f"Going on from round {last.round} of {store.folder}.")
            return state
        return None

    def _run_round(self, state: State) -> None:
        server = state.server
        entry = self.federation.run_round(server)
        state.history.append(entry)
        state.depends_on_length |= self.federation.depends_on_length
        server.weights = as_if_loaded(server.weights)
        server.state = as_if_loaded(server.state)
        if self.tracker is None:
            return
        is_due = self.tracker.is_due(server.round)
        if is_due or server.round == self.federation.settings.rounds:
            self.tracker.track(self.federation.deploy(server), entry)
        if is_due and best_round(state.history) == server.round:
            state.best = self.tracker.model.copy_shared()

    def _finish(self, state: State) -> Trained:
        model = self.federation.model
        last_round = state.server.round
        with self.watcher.watching():
            model.load_shared(self.federation.deploy(state.server))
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
            environment=environment(self.federation.settings),
            kept=kept,
        )
        self.store.mark_trained(trained)
        return trained
