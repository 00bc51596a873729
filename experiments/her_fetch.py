"""SAC with hindsight on Fetch: reaching, or another task with `--env FetchPush-v4`."""

from jaxrl.cli import experiment

if __name__ == "__main__":
    experiment("sac", "FetchReach-v4", hindsight="future", log_info="is_success")
