// Behaviour for the form that stacks.py and review.py render: slice navigation, keyboard shortcuts
// and, in a widget, messages to the kernel.

const ARROW_OFFSETS = { ArrowRight: 1, ArrowDown: 1, ArrowLeft: -1, ArrowUp: -1 };
const WHEEL_STEP_PX = 30; // A touchpad's small deltas accumulate up to this threshold.
const SCROLL_PAUSE_MS = 400;
const ANSWER_DELAY_MS = 500; // The maximum duration of a double click.

// Capture the wheel only if the user moved the pointer onto an image, not if the page scrolled an
// image under the pointer.
let capturesWheel = false;
let lastScrollTime = -Infinity;

class Viewer extends HTMLElement {
  activeIndex = 0; // The stack that the arrow keys control.
  wheelDelta = 0;

  constructor() {
    super();
    this.addEventListener("input", () => this.updateImages());
    this.addEventListener("submit", (event) => event.preventDefault());
    this.addEventListener("keydown", this.onKey);
    this.addEventListener("wheel", this.onWheel, { passive: false });
    for (const type of ["pointermove", "pointerdown", "focusin"]) {
      this.addEventListener(type, (event) => this.activateStack(event.target));
    }
    this.addEventListener("click", (event) => {
      if (event.target.closest("[value=centre]")) this.resetSliders();
    });
  }

  connectedCallback() {
    this.tabIndex = 0;
  }

  queryAll(selector) {
    return [...this.querySelectorAll(selector)];
  }

  get settings() {
    return Object.fromEntries(new FormData(this.querySelector("form")));
  }

  get sliders() {
    return this.queryAll("[type=range]");
  }

  updateImages() {
    const { window = "", zoom = 1, mark } = this.settings;
    this.style.setProperty("--zoom", zoom);
    this.dataset.mark = mark;
    for (const slider of this.sliders) {
      const stack = slider.parentNode;
      stack.classList.toggle("lungbook-active", slider === this.sliders[this.activeIndex]);
      stack.classList.toggle("lungbook-off-centre", slider.value !== slider.defaultValue);
      const image = stack.querySelector("img");
      image.frames ??= JSON.parse(image.dataset.frames);
      image.src = image.frames[window][slider.value];
      image.alt = JSON.parse(image.dataset.captions)[slider.value];
      stack.querySelector(".lungbook-caption").textContent = image.alt;
    }
  }

  activateStack(target) {
    const index = this.queryAll(".lungbook-stack").indexOf(target.closest(".lungbook-stack"));
    if (index < 0 || index === this.activeIndex) return;
    this.activeIndex = index;
    this.updateImages();
  }

  resetSliders() {
    for (const slider of this.sliders) slider.value = slider.defaultValue;
    this.updateImages();
  }

  stepFrame(offset) {
    const slider = this.sliders[this.activeIndex];
    if (slider) slider.valueAsNumber += offset;
    this.updateImages();
  }

  onKey(event) {
    const runsCell = event.key === "Enter" && event.shiftKey;
    if (event.ctrlKey || event.metaKey || event.altKey || runsCell) return;
    event.stopPropagation(); // Block JupyterLab's command-mode shortcuts.
    if (event.target.name === "reviewer") {
      if (event.key === "Enter" && !event.isComposing) this.focus();
      return;
    }
    if (event.key in ARROW_OFFSETS) {
      event.preventDefault();
      this.stepFrame(ARROW_OFFSETS[event.key]);
    }
    const key = event.key.toLowerCase();
    const control = this.queryAll("[data-key]").find((element) => element.dataset.key === key);
    if (!control || event.repeat) return;
    const radios = [...control.querySelectorAll("input")];
    const next = radios[(radios.findIndex((radio) => radio.checked) + 1) % radios.length];
    (next ?? control).click();
  }

  onWheel(event) {
    const slider = event.target.closest(".lungbook-stack")?.querySelector("input");
    if (!slider || !capturesWheel || event.ctrlKey || !event.deltaY) return;
    // Past the last frame the page scrolls again, except during a review.
    const atEnd = slider.value === (event.deltaY > 0 ? slider.max : "0");
    if (atEnd && (slider.hidden || !this.querySelector(".lungbook-answers"))) return;
    event.preventDefault();
    this.focus({ preventScroll: true });
    this.activateStack(slider);
    this.wheelDelta += event.deltaY;
    if (Math.abs(this.wheelDelta) < WHEEL_STEP_PX) return;
    this.stepFrame(Math.sign(this.wheelDelta));
    this.wheelDelta = 0;
  }
}

if (!customElements.get("lungbook-viewer")) {
  customElements.define("lungbook-viewer", Viewer);
  addEventListener("pointermove", (event) => {
    capturesWheel ||= event.timeStamp - lastScrollTime > SCROLL_PAUSE_MS;
  });
  addEventListener("pointerdown", () => (capturesWheel = true), true);
  addEventListener("wheel", (event) => {
    if (event.defaultPrevented) return;
    capturesWheel = false;
    lastScrollTime = event.timeStamp;
  });
}

// The anywidget entry point, called for each view of a `ViewerWidget`.
function render({ model, el }) {
  el.innerHTML = '<lungbook-viewer><form autocomplete="off"></form></lungbook-viewer>';
  const viewer = el.firstChild;
  const form = viewer.firstChild;
  customElements.upgrade(viewer); // The element is not attached to the document yet.
  let version, timer, enableTime;
  let savedSettings = {};

  function updateForm() {
    const page = model.get("page");
    const isNew = page.version !== version;
    const { reviewer, reason, ...displaySettings } = viewer.settings;
    const sliderValues = isNew ? [] : viewer.sliders.map((slider) => slider.value);
    const focused = viewer.matches(":focus-within");
    // Move the focus first, since the focused control is about to be removed.
    if (focused) viewer.focus({ preventScroll: true });
    form.innerHTML = page.html;
    version = page.version;
    if (isNew) enableTime = performance.now() + ANSWER_DELAY_MS;
    savedSettings = { ...savedSettings, ...displaySettings };
    const restored = isNew ? savedSettings : { ...savedSettings, reason };
    for (const [name, value] of Object.entries(restored)) {
      if (form.elements[name]) form.elements[name].value = value;
    }
    sliderValues.forEach((value, index) => (viewer.sliders[index].value = value));
    viewer.classList.remove("lungbook-waiting");
    viewer.updateImages();
    const answers = form.querySelector(".lungbook-answers");
    if (!answers) return;
    // Debounce: disable the answers until the case has been displayed for ANSWER_DELAY_MS.
    answers.disabled = true;
    if (focused) form.querySelector(".lungbook-stacks").scrollIntoView({ block: "nearest" });
    clearTimeout(timer);
    timer = setTimeout(() => (answers.disabled = false), enableTime - performance.now());
  }

  function sendAction(action) {
    model.send({ action, version, ...viewer.settings });
    if (action === "reason") return;
    if (viewer.matches(":focus-within")) viewer.focus({ preventScroll: true });
    clearTimeout(timer);
    viewer.classList.add("lungbook-waiting");
    for (const controls of viewer.queryAll("fieldset")) controls.disabled = true;
  }

  form.addEventListener("click", (event) => {
    const button = event.target.closest("fieldset button");
    const isDoubleClick = event.detail > 1 && button?.closest(".lungbook-answers");
    if (button && !isDoubleClick) sendAction(button.value);
  });
  form.addEventListener("change", ({ target }) => {
    if (["reviewer", "reason"].includes(target.name)) sendAction(target.name);
  });
  model.on("change:page", updateForm);
  updateForm();
}

export default { render };
