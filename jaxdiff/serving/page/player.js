// The slider over a text's passes, and its Play button.

const MILLISECONDS = { forAPass: 400, forAll: 6000 }; // at most, as in a run's report

/** Shows the controls in `node`, which call `show` with a pass from 0 to `last`. */
export function attachPlayer(node, last, show) {
  const button = node.querySelector("button");
  const slider = node.querySelector("input");
  let timer;

  function showCount() {
    node.querySelector("output").textContent = `pass ${slider.value} of ${last}`;
  }

  function showPass() {
    showCount();
    show(slider.valueAsNumber);
  }

  function pause() {
    clearInterval(timer);
    timer = undefined;
    button.textContent = "Play";
  }

  function advance() {
    slider.stepUp();
    if (slider.valueAsNumber === last || !node.isConnected) pause();
    showPass();
  }

  function play() {
    if (slider.valueAsNumber === last) slider.value = 0;
    button.textContent = "Pause";
    timer = setInterval(advance, Math.min(MILLISECONDS.forAPass, MILLISECONDS.forAll / last));
    showPass();
  }

  button.addEventListener("click", () => (timer ? pause() : play()));
  slider.addEventListener("input", () => {
    pause();
    showPass();
  });
  // The slider may lie within the form, which Enter would send.
  slider.addEventListener("keydown", (event) => event.key === "Enter" && event.preventDefault());
  slider.max = last;
  slider.value = last;
  node.hidden = false;
  showCount();
}
