workspace(name = "jaxrl4llm_workspace")
