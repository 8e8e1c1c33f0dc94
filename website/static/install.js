// Puts the address that this page came from into the commands that fetch the course. See website/downloads.py.

// As Python's shlex.quote does it.
const forShell = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'"'"'`)}'`);

if (["http:", "https:"].includes(location.protocol)) {
  for (const line of document.querySelectorAll("pre [data-file]")) {
    line.textContent = `${line.dataset.program} -fLO ${forShell(new URL(line.dataset.file, location.href).href)}\n`;
  }
  for (const sentence of document.querySelectorAll(".by-hand")) sentence.remove();
}
