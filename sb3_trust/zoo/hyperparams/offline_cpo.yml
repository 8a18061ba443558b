# Name your logs with `-params demonstrations:PATH`, or with a `demonstrations:` key in a copy of this file.
# reward_fn and cost_fn take a function's name, as in module.name.
# n_timesteps counts steps in the simulator. The env lends its spaces and limits, and only the evaluation runs it.
default:
  policy: MlpPolicy
  n_timesteps: 2e5
