"""Divides a batch into steps and prefills, by the metadata that Gated DeltaNet and KDA share."""

from typing import Any

from plait.integrations.vllm._served import ServedLayer, Tensors, rows_of


class ServedDeltaRule(ServedLayer):
    def _run_batch(self, tensors: Tensors) -> None:
        m = self._metadata()
        if m is None:
            self._dummy_run(tensors)
        elif m.num_spec_decodes and m.num_prefills and not _drafts_come_first(m):
            self._run_gathered(m, tensors)
        elif m.num_prefills:
            stepped = m.num_decode_tokens + m.num_spec_decode_tokens
            if stepped:
                self._run_steps(m, rows_of(tensors, 0, stepped))
            self._run_prefills(m, rows_of(tensors, stepped, m.num_actual_tokens))
        else:
            self._run_steps(m, rows_of(tensors, 0, m.num_actual_tokens))

    def _run_steps(self, m: Any, tensors: Tensors) -> None:
        if m.num_spec_decodes:
            self._step(tensors, m.spec_state_indices_tensor[:, 0], m.spec_query_start_loc)
        else:
            slots = m.non_spec_state_indices_tensor[: m.num_decode_tokens]
            self._step(rows_of(tensors, 0, len(slots)), slots, None)

    def _run_prefills(self, m: Any, tensors: Tensors) -> None:
        self._prefill(
            tensors, m.prefill_state_indices, m.prefill_query_start_loc,
            m.prefill_has_initial_state, m.checkpoint,
        )  # fmt: skip

    def _run_gathered(self, m: Any, tensors: Tensors) -> None:
        out = tensors.pop("out")
        for run, rows in (
            (self._run_steps, m.spec_token_indx),
            (self._run_prefills, m.non_spec_token_indx),
        ):
            gathered = {name: tensor.index_select(0, rows) for name, tensor in tensors.items()}
            gathered["out"] = out.new_empty(len(rows), out.shape[1])
            run(m, gathered)
            out.index_copy_(0, rows, gathered["out"])


def _drafts_come_first(m: Any) -> bool:
    """They do unless a prompt has as many tokens as a step with drafts, or fewer."""
    return bool(m.spec_sequence_masks_cpu.numpy()[: m.num_spec_decodes].all())
