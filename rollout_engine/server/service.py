"""What the routes of one server share."""

from starlette.requests import Request

from rollout_engine.server.control import EngineControl
from rollout_engine.server.errors import bad_field
from rollout_engine.server.fields import Fields, text
from rollout_engine.server.generation import Generation
from rollout_engine.server.metrics import Metrics
from rollout_engine.server.served_adapters import ServedAdapters
from rollout_engine.server.settings import ServerSettings
from rollout_engine.server.token_names import TokenNames
from rollout_engine.tokenization.responses import ResponseParser


class Service:
    def __init__(self, control: EngineControl, settings: ServerSettings) -> None:
        self.control, self.engine, self.settings = control, control.engine, settings
        self.metrics = Metrics(control, settings.served_model_name)
        self.generation = Generation(control, settings, self.metrics)
        self.adapters = ServedAdapters(self.engine, settings.served_model_name)
        self.token_names = TokenNames(self.engine.tokenizer)
        vocabulary = self.generation.vocabulary
        self.response_parser = ResponseParser(vocabulary, settings.response_template)

    def take_model(self, fields: Fields) -> str:
        """The served model's name, or an adapter's. A request need not name either."""
        served = self.settings.served_model_name
        name: str = fields.take("model", text) or served
        # SGLang's clients name an adapter after a colon, or in a field of its own.
        if name not in self.adapters.loaded:
            name = name.removeprefix(f"{served}:")
        self.adapters.check(name)
        if adapter := fields.take("lora_path", text):
            if name not in (served, adapter):
                raise bad_field("lora_path", "names another adapter than model does")
            self.adapters.check(name := adapter, "lora_path")
        return name


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service
