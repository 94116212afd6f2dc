router_class: rollout_engine.adapters.verl.router.SiblingRouter
home: true
