"""What generators and prompt enhancers have in common: a name, a download, and a place on the Tune page."""

from collections.abc import Callable

from wgpui.jobs import Job, JobStore
from wgpui.settings import Policy
from wgpui_models import catalog
from wgpui_models import download as generators
from wgpui_models.enhancer import catalog as enhancers
from wgpui_models.enhancer.catalog import Enhancer
from wgpui_models.errors import Refusal
from wgpui_models.upscalers.catalog import KANDINSKY

AnyModel = catalog.ModelSpec | Enhancer


def resolve(name: str) -> AnyModel:
    return enhancers.known(name) or catalog.resolve(name)


def is_downloaded(spec: AnyModel) -> bool:
    return enhancers.is_downloaded(spec) if isinstance(spec, Enhancer) else generators.is_downloaded(spec)


def require_downloaded(spec: AnyModel) -> None:
    if not is_downloaded(spec):
        raise Refusal(f"{spec.title} is not downloaded yet. Use the Download button under the model.")


def download_size(spec: AnyModel) -> int:
    return enhancers.download_size(spec) if isinstance(spec, Enhancer) else generators.download_size(spec)


def submit_download(store: JobStore, spec: AnyModel) -> Job:
    """Only once the user has seen its size and licence. A download that is under way is not queued again."""
    request = {"model": spec.name} | ({"enhancer": True} if isinstance(spec, Enhancer) else {})
    under_way = (job for job in store.active() if job.kind == "download" and job.request == request)
    return next(under_way, None) or store.submit("download", request, Policy())


def download(job: Job, progress: Callable[[str, int, int], None], cancelled: Callable[[], bool]) -> AnyModel:
    if job.request.get("enhancer"):
        enhancers.download(enhancer := enhancers.resolve(job.request["model"]), progress, cancelled)
        return enhancer
    name = job.request["model"]
    generators.download(spec := KANDINSKY if name == KANDINSKY.name else catalog.resolve(name), progress, cancelled)
    return spec
