"""Submits a batch's failed jobs again, from the inputs that Redis keeps for them."""

import dataclasses
from collections import defaultdict

from msgspec.structs import replace

from poolq.collect.collector import Collector
from poolq.submit.session import Session
from poolq.submit.submission import Submission
from poolq_shared.config.model_config import ModelConfig
from poolq_shared.config.volume_options import NO_OPTIONS
from poolq_shared.errors import GeneralError, NotAllocated, PoolqError, error_for
from poolq_shared.jobs.arguments import Arguments
from poolq_shared.ledger import batches, stores
from poolq_shared.pooling.pooling import Pooling
from poolq_shared.status import StatusCode
from poolq_shared.wire.messages import JobSpec, Request, Result, decode_poolings, decode_request

_NOT_KEPT = "; Redis does not hold all its inputs for a retry, so submit it again"


def resubmit_failed(session: Session, old: Collector) -> Collector:
    server = session.server
    failed = defaultdict(list)
    for _, (result, entry) in sorted(old.records.at_hand.items()):
        if result.status not in (StatusCode.OK, StatusCode.INFER_CANCELLED):
            failed[entry.inputs].append(result)
    joins = batches.noted(server, old.batch, "stacked")
    if failed and old.is_stack and not joins:
        raise GeneralError(f"the stack of batch {old.batch} was not written; run all of it again")
    requests = {}
    for store, results in failed.items():
        description, left = batches.kept_for_retry(server, store, [r.index for r in results])
        results[:] = (result for result in results if result.index in left)
        if results:
            requests[store] = decode_request(description)
    if failed and not requests:
        later = batches.noted(server, old.batch, "retried")
        raise NotAllocated(
            f"the failed jobs of batch {old.batch} were retried already; retry batch {later}"
            if later
            else f"the failed inputs of batch {old.batch} have expired; submit them again"
        )

    config = ModelConfig(**next((request.config for request in requests.values()), {}))
    submission = Submission(session, config, expected=sum(map(len, failed.values())))
    with submission.dropped_on_error():
        for store, request in requests.items():
            _add_again(session, submission, store, request, failed[store], joins)
        submission.finish()
    if requests:
        batches.note(server, old.batch, "retried", submission.collector.batch)
    for store in requests:
        batches.release(server, store, [result.index for result in failed[store]])
    return submission.collector


def _add_again(
    session: Session,
    submission: Submission,
    store: str,
    request: Request,
    results: list[Result],
    joins: str,
) -> None:
    like = Arguments(None, Pooling(**request.pooling), config=ModelConfig(**request.config))
    specs = {spec.index: spec for spec in request.jobs}
    for result in results:
        spec = specs[result.index]
        (arrays,) = stores.read_jobs(session.server, store, [(spec.index, spec.tensors())])
        arguments = _arguments_of(spec, like, joins)
        if isinstance(arrays, PoolqError):
            submission.add_refused(arguments._replace(x=None), arrays)
        elif arrays or spec.source:
            x, mask, indices = spec.inputs(arrays)
            mask = None if spec.keys.mask_key else mask
            is_given = spec.regions and not (spec.keys.regions_key or spec.keys.offsets_key)
            arguments = arguments._replace(regions=arrays[-1] if is_given else None)
            # A file is read anew, as it may have been put right.
            submission.add(arguments._replace(x=arguments.x or x, mask=mask, indices=indices))
        else:
            note = "" if _NOT_KEPT in result.message else _NOT_KEPT
            submission.add_refused(arguments, error_for(result.status, result.message + note))


def _arguments_of(spec: JobSpec, like: Arguments, joins: str) -> Arguments:
    arguments = like._replace(
        x=spec.place if spec.source else None,
        key=spec.key,
        levels=spec.levels,
        keys=spec.keys,
        siblings=decode_poolings(spec.poolings),
    )
    if (target := spec.target) is None:
        return arguments
    options = target.options or NO_OPTIONS
    options = options if spec.source else dataclasses.replace(options, as_volume=False)
    row = target.row and replace(target.row, joins=joins or target.row.joins)
    return arguments._replace(
        out=target.file if target.path else None,
        overwrite=target.overwrite,
        row=row,
        options=options,
    )
