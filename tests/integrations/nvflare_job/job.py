"""python job.py FOLDER [tensorpost]"""

import sys

from net import Halve, Net
from nvflare.app_opt.pt.recipes import FedAvgRecipe
from nvflare.recipe import SimEnv

from tensorpost.integrations.nvflare import enable

folder = sys.argv[1]
recipe = FedAvgRecipe(
    name="job", model=Net(), min_clients=2, num_rounds=2, train_script="train.py", train_args=folder
)
recipe.add_client_input_filter(Halve(), tasks=["train"])
recipe.add_server_output_filter(Halve(), tasks=["train"])
if "tensorpost" in sys.argv:
    enable(recipe)
recipe.add_client_output_filter(Halve(), tasks=["train"])
recipe.add_server_input_filter(Halve(), tasks=["train"])
recipe.execute(SimEnv(num_clients=2, workspace_root=folder, log_config="full"))
