// A JupyterLab extension that highlights %%cuda cells as C++. It imports nothing, so it needs no
// bundler: JupyterLab only asks a prebuilt extension's container for `init` and `get`.
(() => {
  const CPP = "text/x-c++src";
  const watched = new WeakSet();

  function watch(panel) {
    const notebook = panel?.content;
    if (!notebook?.model?.cells || watched.has(notebook)) return;
    watched.add(notebook);
    const update = () => {
      for (const cell of notebook.model?.cells ?? []) {
        if (cell.type !== "code") continue;
        if (cell.sharedModel.getSource().startsWith("%%cuda")) cell.mimeType = CPP;
        else if (cell.mimeType === CPP) cell.mimeType = notebook.codeMimetype;
      }
    };
    notebook.model.contentChanged.connect(update);
    notebook.model.metadataChanged.connect(update); // A kernel's start resets every cell's type.
    update();
  }

  const plugin = {
    id: "fa-kernels:highlight",
    autoStart: true,
    activate(app) {
      const watchAll = () => Array.from(app.shell.widgets("main")).forEach(watch);
      app.shell.currentChanged?.connect(watchAll);
      app.restored.then(watchAll);
    },
  };

  (window._JUPYTERLAB ??= {})["fa-kernels"] = {
    init() {},
    get: async () => () => ({ __esModule: true, default: plugin }),
  };
})();
