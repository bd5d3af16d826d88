// Where the browser refuses to copy, the text stays selected for the keyboard.
for (const button of document.querySelectorAll(".copy button")) {
  button.addEventListener("click", () => {
    getSelection().selectAllChildren(button.previousElementSibling);
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  });
  button.addEventListener("blur", () => (button.textContent = "Copy"));
}

// The rest of a list takes the place of the words that stood for it.
document.addEventListener("click", ({ target }) => {
  if (!target.matches(".rest")) return;
  Object.assign(target.nextElementSibling, { hidden: false, tabIndex: -1 }).focus({ preventScroll: true });
  target.remove();
});
