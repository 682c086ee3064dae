// The server's models, and which of them the chat is with. The choice outlasts a reload.

const picker = byId("choice");

let offered = []; // entries of GET /v1/models: those that can chat, or if none can, the first
let modelNames = null; // from GET /status, which has each model once and leaves out its aliases

const chosenModel = () => offered.find(({ id }) => id === picker.value);
const canChat = (model) => model.supported_tasks.includes("generate");

// The name under which GET /status has a model's cores. An adapter runs on its parent's.
const coresName = (model) => model.parent ?? model.id;

// Reads the list again, and returns the chosen model's entry.
async function describeModel(signal) {
  const { data } = await callForJson("v1/models", { signal });
  const chatting = data.filter(canChat);
  const distinct = chatting.filter((model) => modelNames?.includes(coresName(model)));
  offered = [distinct, chatting, data.slice(0, 1)].find((each) => each.length);
  showPicker();
  return chosenModel();
}

function showPicker() {
  const ids = offered.map(({ id }) => id);
  if (ids.join("\n") !== [...picker.options].map(({ value }) => value).join("\n")) {
    const wanted = load(picker.id, "");
    picker.replaceChildren(...ids.map((id) => new Option(id, id, false, id === wanted)));
  }
  byId("model").hidden = ids.length > 1;
  byId("picker").hidden = ids.length < 2;
  showChoice();
}

function showChoice() {
  setText(byId("model"), (byId("model").title = picker.value));
  showDefaults(chosenModel());
}

picker.addEventListener("change", () => {
  save(picker.id, picker.value);
  showChoice();
});
