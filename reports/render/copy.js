// Where the browser refuses to copy, the text stays selected for the keyboard.
for (const button of document.querySelectorAll(".copy button")) {
  button.addEventListener("click", () => {
    getSelection().selectAllChildren(button.previousElementSibling);
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  });
  button.addEventListener("blur", () => (button.textContent = "Copy"));
}
