# Name the demonstrations here (`demonstrations: path`) or with `-params demonstrations:path`.
# `learner: cpo` with `cost_limit: 5` imitates within a limit; `learner_kwargs` holds the learner's own settings.
default:
  policy: MlpPolicy
  n_timesteps: 1e6
