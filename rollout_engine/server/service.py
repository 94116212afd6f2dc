"""What the routes of one server share."""

from starlette.requests import Request

from rollout_engine.server.control import EngineControl
from rollout_engine.server.errors import ApiError
from rollout_engine.server.fields import Fields, text
from rollout_engine.server.generation import Generation
from rollout_engine.server.metrics import Metrics
from rollout_engine.server.settings import ServerSettings
from rollout_engine.server.token_names import TokenNames
from rollout_engine.tokenization.responses import ResponseParser


class Service:
    def __init__(self, control: EngineControl, settings: ServerSettings) -> None:
        self.control, self.engine, self.settings = control, control.engine, settings
        self.metrics = Metrics(control, settings.served_model_name)
        self.generation = Generation(control, settings, self.metrics)
        self.token_names = TokenNames(self.engine.tokenizer)
        vocabulary = self.generation.vocabulary
        self.response_parser = ResponseParser(vocabulary, settings.response_template)

    def take_model(self, fields: Fields) -> None:
        """A request need not name the model, but may not name another."""
        self.check_model(fields.take("model", text))

    def check_model(self, name: str | None) -> None:
        if name and name != (served := self.settings.served_model_name):
            message = f"the model {name[:200]!r} is not served here; {served!r} is"
            raise ApiError(404, message, param="model", code="model_not_found")


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service
