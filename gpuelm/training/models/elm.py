"""The fits of ``ELMRegressor``, ``ELMClassifier`` and ``HiddenLayer``, and of their kin on series.

The device does the work that grows with the rows, or with the cube of the nodes. All else is done
on the host, on a sample of at most 5,000 rows. Only the levels' effects, and the links of wide
sparse inputs, are fitted there to more.
"""

from gpuelm.prediction.state import Fitted, FittedLayer
from gpuelm.training.inputs.prepare import prepare_inputs, survey_rows
from gpuelm.training.job import Job
from gpuelm.training.memory import reserve_layer, reserve_memory
from gpuelm.training.models.finish import finish, schema_for
from gpuelm.training.readout.design import Design
from gpuelm.training.readout.ladder import first_dtype
from gpuelm.training.readout.losses import check_support
from gpuelm.training.selection.search import draw_layer
from gpuelm.training.selection.select import fit_readout
from gpuelm.training.selection.validation import choose_validation


def fit_elm(job: Job) -> Fitted:
    """A random hidden layer, then one ridge regression on its outputs H."""
    with job.running():
        # Refuse a job that is too large. The rows move to the device if there is room for them.
        job = reserve_memory(job)
        check_support(job.source, job.settings.loss)
        # One pass checks X and samples its rows. Then the columns are encoded and scaled.
        inputs = prepare_inputs(job, survey_rows(job))
        # Errors are estimated by leaving out the user's groups. Or else single rows, and beside
        # them any groups of near copies, or blocks of time.
        validation = choose_validation(job, inputs.survey)
        # Small pilot models settle how the weights are drawn, their scale (the gain), and the
        # ridge of the inputs' direct links to the outputs. The number of nodes is given.
        layer = draw_layer(job, inputs, validation, first_dtype(job))
        # Choose alpha by out-of-sample error, and solve. H is made a block of rows at a time.
        design = Design.of(job, inputs, layer)
        model, held_out = fit_readout(design, validation, job.settings)
        # The out-of-sample outputs calibrate the probabilities or the intervals, and beyond the
        # training range the model is made to go on along a line.
        return finish(job, inputs, validation, model, held_out)


def fit_layer(job: Job, dtype: str) -> FittedLayer:
    """The hidden layer alone."""
    with job.running():
        job = reserve_layer(job)
        inputs = prepare_inputs(job, survey_rows(job))
        validation = choose_validation(job, inputs.survey)
        layer = draw_layer(job, inputs, validation, dtype)
        return FittedLayer(schema_for(job.schema, layer), layer, job.backend.name)
