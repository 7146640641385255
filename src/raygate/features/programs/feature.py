"""What programs add to the gateway."""

from pathlib import Path

from raygate.features.programs import api, service, web
from raygate.services.gateway import Feature, MenuItem

FEATURE = Feature(
    name="programs",
    routers=(api.router,),
    pages=(web.router,),
    templates=Path(__file__).with_name("templates"),
    menu=(MenuItem(50, "/programs", "Programs"),),
    page_parts=("job_arguments.html", "job_details.html"),
    job_page_values=web.job_page_values,
    submit_checks=(service.check_still_shared,),
)
